from gpupca.cli import main

main(prog_name="gpupca")
