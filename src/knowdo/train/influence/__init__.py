"""The influence of training documents on a model's answers, by EK-FAC (Grosse et al., 2023)."""
