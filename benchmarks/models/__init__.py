"""How well `check_model` finds bugs, on which models it runs, and what it costs."""
