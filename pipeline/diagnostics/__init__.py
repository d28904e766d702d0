"""What a job tells about itself: progress, timings, its report and the dashboard page."""
