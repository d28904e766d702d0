"""Diagnostics of a job: its progress, its timings, its report and the dashboard page."""
