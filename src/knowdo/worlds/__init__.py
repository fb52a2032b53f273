"""Gymnasium environments and their classical policies."""
