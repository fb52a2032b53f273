"""Agents of the OpenAI Agents SDK, Pydantic AI and LangGraph, as models that take one step at a time."""
