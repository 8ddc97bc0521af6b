"""The devices: what each must offer (`protocol`), and the choice among them (`devices`)."""
