"""Files of any supported format, as chunks of the wanted columns. No reader guesses a type."""
