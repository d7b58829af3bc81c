"""Cost formulas as pure functions: no torch, no Streamlit, no I/O."""
