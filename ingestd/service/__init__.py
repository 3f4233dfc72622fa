"""The daemon as a service: systemd, live reload, HTTP."""
