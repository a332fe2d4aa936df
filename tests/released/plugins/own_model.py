# own_model.py
import joblib


def load(settings):
    return joblib.load(settings.model)
