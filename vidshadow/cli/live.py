"""The `live` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vidshadow.cli.console import ProgressLog, print_json, print_message, print_table
from vidshadow.cli.options import Duration, Json, Overwrite, expand_option_groups
from vidshadow.config import Encoding, Settings

SUMMARY_TEMPLATE = "{frames_out} frames at {fps:.1f} fps, {frames_dropped} dropped; 95% within {latency_p95_ms:.0f} ms"


@expand_option_groups
def live(
    settings: Settings,
    encoding: Encoding,
    source: Annotated[
        str | None, Argument(help="A camera's index or name, a stream URL or a file. [default: the first camera]")
    ] = None,
    destinations: Annotated[
        list[str] | None, Option("-o", "--output", metavar="FILE_OR_URL", help="Record or stream; repeatable.")
    ] = None,
    virtual_camera: Annotated[
        bool, Option("--virtual-camera", help="Output to a virtual camera, for OBS and video calls.")
    ] = False,
    no_preview: Annotated[bool, Option("--no-preview", help="Do not serve the preview page.")] = False,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The preview's port; 0 picks a free one.")] = 0,
    list_cameras: Annotated[bool, Option("--list", help="List the cameras and exit.")] = False,
    size: Annotated[str | None, Option(metavar="WxH", help="The frame size to request from the camera.")] = None,
    fps: Annotated[float | None, Option(metavar="N", help="The frame rate to request from the camera.")] = None,
    ca_file: Annotated[
        Path | None, Option(metavar="PEM", help="Trust this certificate or CA for the source, not the system's.")
    ] = None,
    tls_hostname: Annotated[
        str | None, Option(metavar="NAME", help="The name in the source's certificate, if not the URL's host.")
    ] = None,
    duration: Duration = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Remove the shadows from a camera or stream, in real time."""
    if list_cameras:
        _print_cameras(as_json=json)
        return

    from vidshadow.media.capture import Capture
    from vidshadow.realtime.run import check_destinations, run_live
    from vidshadow.realtime.session import LiveSession

    check_destinations(destinations or [], source, settings, overwrite=overwrite)
    with LiveSession(Capture(source, size, fps, ca_file, tls_hostname), settings, duration) as session:
        progress_log = ProgressLog()
        summary, error = run_live(
            session,
            destinations or [],
            encoding,
            virtual_camera=virtual_camera,
            preview_port=None if no_preview else port,
            on_frame=lambda: progress_log.report(lambda: SUMMARY_TEMPLATE.format_map(session.create_summary())),
        )
    if json:
        print_json(summary)
    print_message(SUMMARY_TEMPLATE.format_map(summary))
    for output in summary["outputs"]:
        if output["dropped"]:
            print_message(f"note: {output['name']} dropped {output['dropped']} more")
    if error:
        raise error


def _print_cameras(*, as_json: bool) -> None:
    from vidshadow.media.camera_listing import list_cameras

    listing = list_cameras()
    rows = [{"index": index, "name": c.name, "device": c.device} for index, c in enumerate(listing.cameras)]
    if as_json:
        print_json({"cameras": rows})
    elif rows:
        print_table(rows[0], (row.values() for row in rows))
    elif not listing.denied_devices:
        print_message("No camera is connected.")
    if listing.denied_devices:
        print_message(f"note: {listing.format_permission_error()}")
