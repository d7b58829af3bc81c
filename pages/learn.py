"""Learn: short lessons, each of which asks for a guess before it measures."""

from pathlib import Path

from perfcore.ui.learn import lesson_view
from perfcore.ui.learn.page import LearnPage

lesson_view.show(LearnPage(Path(__file__)))
