"""What every check answers with, and is given: results, gates, causes, notes and limits. No torch."""
