"""The federated loop: windows, rounds, cohorts and the server."""
