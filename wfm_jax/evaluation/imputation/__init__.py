"""The imputation benchmark, which hides and predicts values, and the filling of users' tables."""
