"""Health: whether this card is sound, and whether this machine has what measuring needs."""

import streamlit as st

from perfcore.health import html
from perfcore.ui import health_views
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.shell import BADGES, one_line_errors, open_page, show_heading
from perfcore.ui.frame.view import source_label

with one_line_errors():
    source = open_page()
    Controls("health", source.device).finish()
    st.html(html.style())
    show_heading(st.container(key="heading"), "Health", source_label(source), BADGES[source.kind])
    st.caption("Is this card sound, and does this machine have what measuring needs?")
    report, set_up = st.tabs(["Report", "This machine's set-up"])
    with report:
        health_views.show_health(source)
    with set_up:
        health_views.show_doctor(source)
