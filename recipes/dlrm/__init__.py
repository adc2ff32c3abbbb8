"""DLRM, the deep learning recommendation model of Naumov et al. (2019)."""
