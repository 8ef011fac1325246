"""The DP-SGD config, Poisson sampling and accounting."""
