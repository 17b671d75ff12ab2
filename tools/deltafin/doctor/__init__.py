"""Will it run here, and how fast? Checks, measurements and a forecast, with no network and no torch in this process."""
