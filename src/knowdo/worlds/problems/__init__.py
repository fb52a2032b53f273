"""Generated problems with known answers: stories of counting, and questions about invented documents."""
