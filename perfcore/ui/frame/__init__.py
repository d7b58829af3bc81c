"""The frame that every page fills: heading, controls, measuring, tables and exports."""
