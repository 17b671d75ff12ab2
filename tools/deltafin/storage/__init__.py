"""From the drive to the backend: direct reads, the spine's ring, the expert cache and the memory plan."""
