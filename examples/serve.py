"""Put a model behind HTTP. It needs Flask and waitress, which the `examples` extra installs.

    python serve.py init_net.pb predict_net.pb          # or model.onnx
    curl localhost:8000/model
    curl localhost:8000/run -H 'Content-Type: application/json' -d '{"data": [[1, 2, 3]]}'
    curl localhost:8000/run -H 'Content-Type: application/x-npz' --data-binary @inputs.npz -o outputs.npz

A request has an array for each input, as JSON or as an .npz, and is answered in the same form.
There is no authentication: to serve other machines, put a proxy in front that has it.
"""

import argparse
import io
import logging

import flask
import numpy as np
import waitress
from werkzeug.exceptions import HTTPException

from recaffe.proto import RecaffeError
from recaffe.runtime import Model

JSON, NPZ = "application/json", "application/x-npz"


def create_app(model, most_bytes=16 << 20):
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = most_bytes

    @app.get("/model")
    def describe():
        return {"inputs": described(model.inputs), "outputs": described(model.outputs)}

    @app.post("/run")
    def run():
        kind = flask.request.mimetype
        if kind not in (JSON, NPZ):
            flask.abort(415, f"the Content-Type should be {JSON} or {NPZ}")
        given = from_json() if kind == JSON else from_npz(flask.request.get_data(), most_bytes)
        if given.keys() != model.inputs.keys():  # `run` would also let a request replace a weight
            flask.abort(422, f"the model takes {list(model.inputs)}, got {list(given)[:20]}")
        inputs = {name: converted(name, given[name], spec.dtype) for name, spec in model.inputs.items()}
        try:
            outputs = model.run(inputs)  # a Model keeps nothing between calls, and threads may share it
        except RecaffeError as error:  # such as a wrong shape, or an index that is out of range
            flask.abort(422, str(error))
        if kind == JSON:
            return {name: as_lists(array) for name, array in outputs.items()}
        np.savez(data := io.BytesIO(), **outputs)
        return flask.Response(data.getvalue(), mimetype=NPZ)

    @app.errorhandler(HTTPException)
    def explain(error):
        return {"error": error.description}, error.code

    return app


def described(types):
    return {name: {"dtype": dtype and str(dtype), "shape": shape} for name, (dtype, shape) in types.items()}


def from_json():
    try:
        body = flask.json.loads(flask.request.get_data())
        return {name: np.array(value) for name, value in body.items()}
    except (ValueError, AttributeError, RecursionError):
        flask.abort(400, "the body should be a JSON object with a rectangular array for each input")


def from_npz(data, most_bytes):
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            fits = sum(member.file_size for member in archive.zip.infolist()) <= most_bytes
            arrays = {name: np.asarray(archive[name]) for name in archive if fits}
    except Exception:  # NumPy and zipfile raise many kinds
        flask.abort(400, "the body should be an .npz of numbers")
    if not fits:
        flask.abort(413, f"unpacked, the arrays are over the limit of {most_bytes} bytes")
    return arrays


def converted(name, array, dtype):
    """To the type that the model takes, if it says. Only floats may be rounded."""
    if array.dtype.kind not in "fiub":
        flask.abort(422, f"the input {name!r} should hold numbers")
    dtype = dtype or (np.dtype("float32") if array.dtype.kind == "f" else array.dtype)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if not np.all(np.isfinite(cast) if dtype.kind == "f" else cast == array):
        flask.abort(422, f"the input {name!r} has values that are not finite or do not fit {dtype}")
    return cast


def as_lists(array):
    """JSON has no NaN or infinity, so those become null."""
    return (np.where(np.isfinite(array), array, None) if array.dtype.kind == "f" else array).tolist()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="an init net, a .prototxt or an .onnx file")
    parser.add_argument("predict", nargs="?", help="the predict net, or the .caffemodel")
    parser.add_argument("--host", default="127.0.0.1", help="by default only this machine can connect")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-mb", type=int, default=16, help="the limit on a request's body (default 16)")
    options = parser.parse_args()
    limit = options.max_mb << 20
    try:
        app = create_app(Model(options.model, options.predict), limit)
        server = waitress.create_server(
            app, host=options.host, port=options.port, max_request_body_size=limit
        )
    except (RecaffeError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    server.print_listen("Serving on http://{}:{}")
    server.run()


if __name__ == "__main__":
    main()
