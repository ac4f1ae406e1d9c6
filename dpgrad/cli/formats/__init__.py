"""The formats of data files. Each reader yields whole texts, or raises `Problem`: none guesses at a break."""
