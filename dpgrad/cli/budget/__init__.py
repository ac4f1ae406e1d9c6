"""`dpgrad plan`, `dpgrad epsilon` and `dpgrad calibrate`."""
