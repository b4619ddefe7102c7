"""Charts as SVG paths, for the HTML page."""
