"""What only the notebooks need: their runs, profiles, plots, widgets and exercise checks."""
