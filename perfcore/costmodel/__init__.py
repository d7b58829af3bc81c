"""The one way from kernels to time on a card. Pure: no torch, no Streamlit, no I/O."""
