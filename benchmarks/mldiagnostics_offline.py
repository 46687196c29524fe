"""Opens a google-cloud-mldiagnostics run whose real logging client talks to a stand-in.

Its control plane and its look-ups of the metadata server are replaced, since neither is measured.
"""

import urllib.error
from unittest import mock

import grpc
import requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import logging
from google.cloud.logging_v2 import _gapic
from google.cloud.logging_v2.services.logging_service_v2 import LoggingServiceV2Client, transports


def open_run(address):
    client = logging.Client(project="bench", credentials=AnonymousCredentials())
    transport = transports.LoggingServiceV2GrpcTransport(channel=grpc.insecure_channel(address))
    client._logging_api = _gapic._LoggingAPI(LoggingServiceV2Client(transport=transport), client)
    mock.patch("google.cloud.logging.Client", return_value=client).start()
    mock.patch("requests.get", side_effect=requests.ConnectionError).start()
    mock.patch("urllib.request.urlopen", side_effect=urllib.error.URLError("offline")).start()

    import google_cloud_mldiagnostics as sdk

    plane = "google_cloud_mldiagnostics.clients.control_plane_client.ControlPlaneClient"
    mock.patch(plane).start().return_value.create_ml_run.return_value = {"name": "runs/bench"}
    sdk.machinelearning_run("bench", project="bench", region="us-central1", run_workload_id="bench")
    return sdk.metrics
