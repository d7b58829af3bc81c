"""Health: whether this card is sound, and whether this machine has what measuring needs."""

import streamlit as st

from perfcore import html_report
from perfcore.ui import health_views
from perfcore.ui.frame.layout import Page
from perfcore.ui.frame.messages import one_line_errors

with one_line_errors():
    question = "Is this card sound, and does this machine have what measuring needs?"
    page = Page("health", "Health", question)
    page.controls.finish()
    st.html(html_report.style())
    with st.container():
        health_views.show_health(page)
    page.section("This machine's set-up", health_views.show_doctor, page.source)
