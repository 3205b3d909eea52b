"""Why a bundle failed."""
