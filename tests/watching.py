"""Reads event files back with TensorBoard's own readers."""

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray


class Board:
    """What a TensorBoard that stays open shows."""

    def __init__(self, logdir):
        self._logdir = str(logdir)
        self._runs = EventMultiplexer(tensor_size_guidance={"scalars": 0})

    def scalars(self):
        """The steps and values, by run and tag."""
        self._runs.AddRunsFromDirectory(self._logdir).Reload()
        return {
            run: {
                tag: [
                    (each.step, make_ndarray(each.tensor_proto).item())
                    for each in self._runs.Tensors(run, tag)
                ]
                for tag in tags
                if self._runs.Tensors(run, tag)
            }
            for run, tags in self._runs.PluginRunToTagToContent("scalars").items()
        }


def stored_steps(run, tag="curves/loss"):
    """Of every point in a run's files, including any that a reader would discard."""
    files = sorted(run.glob("tensorboard/*tfevents*"))
    events = (Event.FromString(raw) for f in files for raw in RawEventFileLoader(str(f)).Load())
    return [event.step for event in events for value in event.summary.value if value.tag == tag]
