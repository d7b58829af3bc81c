"""Rows, and what follows from them: waterfall, findings, advice, accuracy and benchmark."""
