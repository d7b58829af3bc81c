"""Controls, charts and exports that the pages share."""
