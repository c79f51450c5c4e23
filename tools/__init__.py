"""Development tools. None of this ships in a wheel."""
