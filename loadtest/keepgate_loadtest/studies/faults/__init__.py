"""Does a gateway keep what it acknowledged, while many things go wrong at once?"""
