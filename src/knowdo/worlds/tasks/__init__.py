"""Generated tool tasks, and the tools that execute against their seeded worlds."""
