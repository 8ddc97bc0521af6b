"""One self-contained HTML page about a fit, with no script and nothing to fetch."""

from gpupca.report.page import check_report_name, write_report

__all__ = ["check_report_name", "write_report"]
