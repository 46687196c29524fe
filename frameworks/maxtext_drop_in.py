"""Runs MaxText, unedited, with tpuobs in place of Google's ML Diagnostics SDK."""

import runpy
import sys

import tpuobs.mldiagnostics

sys.modules["google_cloud_mldiagnostics"] = tpuobs.mldiagnostics
runpy.run_module("maxtext.trainers.pre_train.train", run_name="__main__", alter_sys=True)
