"""Videos and sounds as phones and editors save them. The ffmpeg program writes and judges them."""

import io
import shutil
import struct
import subprocess
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from quadtone.api import clips, videos
from quadtone.api.errors import InvalidRequest
from quadtone.api.file_kinds import is_video
from quadtone.api.sounds import check_sound, read_sound, read_soundtrack
from quadtone.api.videos import open_video
from support.clips import frames_of, sound, video, video_file

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed"),
]

SIZE = (64, 48)
SOURCE = video(1, 30, SIZE, 30)
EXACT = "-sws_flags bicubic+accurate_rnd+full_chroma_int"
# Older releases of ffmpeg take chroma samples to be centred, whatever a file says.
H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -x264-params chromaloc=1"
HDR_TRANSFERS = ["arib-std-b67", "smpte2084"]  # HLG and PQ
TONE = "-f lavfi -i aevalsrc=0.5*sin(2*PI*(200+300*t)*t):d=1"


@pytest.fixture
def ffmpeg(tmp_path):
    """Run ffmpeg beside `in.mov`, and return the file that its last argument names."""
    (tmp_path / "in.mov").write_bytes(SOURCE)
    Image.new("RGB", SIZE).save(tmp_path / "cover.png")

    def run(arguments):
        command = ["ffmpeg", "-v", "error", "-nostdin", "-y", *arguments.split()]
        subprocess.run(command, cwd=tmp_path, check=True)
        return (tmp_path / command[-1]).read_bytes()

    return run


def ours(data, rate=24):
    opened = open_video("video", data)
    return np.stack(opened.frames(rate, opened.frame_count(rate), opened.size))


def theirs(ffmpeg, name, size=SIZE, filters="fps=24"):
    raw = ffmpeg(f"-i {name} -vf {filters} {EXACT} -f rawvideo -pix_fmt rgb24 out.raw")
    return np.frombuffer(raw, np.uint8).reshape(-1, size[1], size[0], 3)


def distance(frames, others):
    """The mean difference in levels, in the frame that differs most."""
    assert frames.shape == others.shape
    return np.abs(frames.astype(int) - others).mean(axis=(1, 2, 3)).max()


def with_matrix(data, a, b, c, d):
    """An MP4 with another display matrix in its track's header."""
    start = data.index(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    return data[:start] + matrix + data[start + len(matrix) :]


@pytest.mark.parametrize(
    "arguments",
    [
        f"{H264} a.mp4",
        f"{H264} -movflags frag_keyframe+empty_moov a.mp4",
        f"{H264} -vf scale=out_color_matrix=bt709 -colorspace bt709 a.mov",
        f"{H264} -vf scale=out_range=pc -color_range pc a.mkv",
        "-c:v libx265 -x265-params log-level=none:chromaloc=1 -pix_fmt yuv420p10le a.mov",
        "-c:v libvpx-vp9 -pix_fmt yuv420p -live 1 a.webm",  # as a browser records, with no length
        "-c:v prores_ks a.mov",
    ],
)
def test_frames_have_the_colours_that_ffmpeg_shows(ffmpeg, arguments):
    frames = ours(ffmpeg(f"-i in.mov {arguments}"), 30)
    expected = theirs(ffmpeg, arguments.split()[-1], filters="fps=30")
    assert distance(frames, expected) < 1
    assert distance(frames, np.roll(expected, 1, axis=0)) > 5


def test_a_wide_gamut_is_converted(ffmpeg):
    source = "pin=bt709:tin=iec61966-2-1:min=gbr:t=iec61966-2-1:m=bt709:r=limited"
    convert = f"-vf format=gbrp,zscale={source}:p=smpte432,format=yuv444p10le"
    data = ffmpeg(f"-i in.mov {convert} -c:v ffv1 -color_primaries smpte432 a.mkv")
    original = np.stack(frames_of(SOURCE))
    assert distance(ours(data, 30), original) < 1
    assert distance(theirs(ffmpeg, "a.mkv", filters="fps=30"), original) > 3


def hdr_video(ffmpeg, transfer, white, encoder="-c:v ffv1 a.mkv"):
    """`in.mov` as 10-bit HDR in BT.2020, with its white at `white` cd/m²."""
    linear = "zscale=pin=bt709:tin=iec61966-2-1:min=gbr:p=bt2020:t=linear:m=gbr,format=gbrpf32le"
    hdr = f"zscale=t={transfer}:m=bt2020nc:r=limited:npl={white}:agamma=0,format=yuv444p10le"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    return ffmpeg(f"-i in.mov -frames:v 2 -vf format=gbrp,{linear},{hdr} {tags} {encoder}")


@pytest.mark.parametrize("transfer", HDR_TRANSFERS)
def test_sdr_that_was_made_hdr_comes_back(ffmpeg, transfer):
    original = np.stack(frames_of(SOURCE)[:2])
    error = distance(ours(hdr_video(ffmpeg, transfer, 203), 30), original)
    untreated = distance(theirs(ffmpeg, "a.mkv", filters="fps=30"), original)
    assert error < 8  # its highlights are rolled off
    assert untreated > 20


@pytest.mark.parametrize("transfer", HDR_TRANSFERS)
def test_hdr_greys_are_kept_below_the_knee_and_rolled_off_above(ffmpeg, tmp_path, transfer):
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (16, 256, 3))
    (tmp_path / "in.mov").write_bytes(video_file([ramp.copy()] * 2, 30))
    levels = ours(hdr_video(ffmpeg, transfer, 203), 30)[0, 0, :, 1].astype(int)
    assert np.abs(levels[:176] - np.arange(176)).max() <= 1
    assert len(set(levels[:176])) > 165  # 8 bits of HDR would leave gaps
    assert abs(levels[255] - 229) <= 1
    levels = ours(hdr_video(ffmpeg, transfer, 1000), 30)[0, 0, :, 1].astype(int)
    assert set(np.diff(levels[128:])) == {0, 1}
    assert levels[160] < 250
    assert levels[255] == 255


def test_an_hdr_video_from_an_upright_phone_is_turned_and_resized(ffmpeg):
    hevc = "-pix_fmt yuv420p10le -c:v libx265 -x265-params log-level=none a.mp4"
    data = hdr_video(ffmpeg, "arib-std-b67", 203, hevc)
    turned = Image.fromarray(ours(data)[0]).transpose(Image.Transpose.ROTATE_270)
    frames = open_video("video", with_matrix(data, 0, 1, -1, 0)).frames(30, 1, (24, 40))
    assert distance(np.stack(frames), np.stack([turned.resize((24, 40))])) < 2


def test_dolby_vision_is_read_only_if_it_has_a_base_layer(ffmpeg, tmp_path):
    # A NAL unit of Dolby Vision metadata: its header, an empty payload, a CRC and the end mark.
    metadata = bytes.fromhex("00000001 7c01 19 ffffffff 00000300 00 80")

    def hevc(tags, suffix):
        encoder = "-pix_fmt yuv420p10le -c:v libx265 -x265-params log-level=none"
        stream = ffmpeg(f"-i in.mov -frames:v 1 {encoder} {tags} a.hevc")
        (tmp_path / "b.hevc").write_bytes(stream + suffix)
        return ffmpeg("-i b.hevc -c copy b.mp4")

    hlg = "-color_trc arib-std-b67 -color_primaries bt2020 -colorspace bt2020nc"
    assert np.array_equal(ours(hevc(hlg, metadata)), ours(hevc(hlg, b"")))
    with pytest.raises(InvalidRequest, match=r"^video is Dolby Vision profile 5"):
        open_video("video", hevc("-color_range pc", metadata))


def test_every_turn_and_mirror_is_applied(ffmpeg, tmp_path):
    upright = ffmpeg(f"-i in.mov -frames:v 2 {H264} a.mp4")
    seen = set()
    for signs in videos.TURNS:
        data = with_matrix(upright, *signs)
        (tmp_path / "b.mp4").write_bytes(data)
        size = SIZE if signs[0] else SIZE[::-1]
        frames = ours(data, 30)
        assert distance(frames, theirs(ffmpeg, "b.mp4", size, "fps=30")) < 1, signs
        seen.add(frames.tobytes())
    assert len(seen) == 8
    with pytest.raises(InvalidRequest, match="not a quarter turn"):
        ours(with_matrix(upright, 1, 1, -1, 1))


@pytest.mark.parametrize("rate", [16, 24])
def test_a_variable_frame_rate_is_resampled_by_its_timestamps(ffmpeg, rate):
    uneven = "-vf select=lt(n\\,9)+not(mod(n\\,7))+gt(n\\,26) -vsync vfr -bf 0"
    frames = ours(ffmpeg(f"-i in.mov {uneven} {H264} a.mp4"), rate)
    assert len(frames) == rate
    assert distance(frames, theirs(ffmpeg, "a.mp4", filters=f"fps={rate}")) < 1


def test_an_edit_list_and_a_late_start_are_followed(ffmpeg):
    whole = ours(ffmpeg(f"-i in.mov {H264} -sc_threshold 0 a.mp4"), 30)
    # Without encoding again, the first 12 frames stay in the file and an edit list hides them.
    assert np.array_equal(ours(ffmpeg("-ss 0.4 -i a.mp4 -c copy b.mp4"), 30), whole[12:])
    for name in ("b.mp4", "b.mkv"):
        late = ffmpeg(f"-i a.mp4 -c copy -output_ts_offset 5 {name}")
        assert np.array_equal(ours(late, 30), whole)


def test_pixels_that_are_not_square_are_made_so(ffmpeg):
    data = ffmpeg(f"-i in.mov -vf setsar=3/2 {H264} a.mp4")
    expected = theirs(ffmpeg, "a.mp4", (96, 48), "fps=24,scale=iw*sar:ih")
    assert distance(ours(data), expected) < 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{H264} -color_trc log100 a.mp4", "has colours that are not read"),
        ("-c:v h263 -s 128x96 -frames:v 1 a.mov", "holds h263 video, which is not read"),
        ("-frames:v 1 a.avi", "is not a video in one of MP4"),
        ("-frames:v 1 a.png", "is not a video in one of MP4"),
        ("-frames:v 1 -s 66x2 -c:v png a.mov", "is 66×2; the limit is 32:1"),
        ("-vf setpts=700*PTS -vsync vfr -c:v png a.mkv", "lasts 677 s; the limit is 600 s"),
        ("-vf setpts=700*PTS -vsync vfr -c:v vp8 -live 1 a.webm", "lasts 677 s"),
    ],
)
def test_what_is_not_read_is_refused_by_name(ffmpeg, arguments, message):
    with pytest.raises(InvalidRequest, match=f"^video {message}"):
        open_video("video", ffmpeg(f"-i in.mov {arguments}"))


def test_the_limits_hold_when_a_header_is_false(ffmpeg, monkeypatch):
    data = ffmpeg("-i in.mov -c:v png a.mov")
    stated = data.rindex(b"png ") + 28
    assert struct.unpack_from(">2H", data, stated) == SIZE
    understated = data[:stated] + struct.pack(">2H", 8, 8) + data[stated + 4 :]
    with monkeypatch.context() as patch:
        patch.setattr(videos, "MAX_PIXELS", 1000)
        for file in (data, understated):
            with pytest.raises(InvalidRequest, match="is 64×48; the limit is 1000 pixels"):
                open_video("video", file)
    monkeypatch.setattr(videos, "MAX_DECODED_FRAMES", 10)
    assert len(open_video("video", data).frames(30, 5, SIZE)) == 5
    with pytest.raises(InvalidRequest, match="more than 10 frames in the part that is used"):
        ours(data)
    monkeypatch.setattr(clips, "MAX_PACKETS", 20)
    with pytest.raises(InvalidRequest, match="more than 20 packets"):
        open_video("video", data)
    monkeypatch.setattr(clips, "MAX_PACKET_BYTES", 100)
    with pytest.raises(InvalidRequest, match="more than 100 bytes in its packets"):
        open_video("video", data)
    monkeypatch.setattr(clips, "MAX_BYTES", 100)
    with pytest.raises(InvalidRequest, match="bytes; the limit is 100"):
        open_video("video", data)


def test_a_file_that_names_other_files_is_not_followed(ffmpeg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ffmpeg(f"{TONE} a.wav")
    playlist = ffmpeg("-i a.wav -f hls a.m3u8")
    script = b"ffconcat version 1.0\nfile a.wav\n"
    (tmp_path / "list.txt").write_bytes(script)
    assert ffmpeg("-i list.txt b.wav")  # ffmpeg itself follows it
    for data in (script, playlist):
        with pytest.raises(InvalidRequest, match=r"^audio is damaged, or is not one of MP4"):
            check_sound("audio", data)
        with pytest.raises(InvalidRequest, match=r"^video is not a video"):
            open_video("video", data)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_damaged_video_gets_one_clear_error(ffmpeg, name, capfd):
    data = ffmpeg(f"-stream_loop 2 -i in.mov {TONE} {H264} -movflags +faststart {name}")
    for length in (20, len(data) // 2):
        with pytest.raises(InvalidRequest, match=r"^video is damaged"):
            ours(data[:length])
    random = np.random.default_rng(0)
    refusals = []
    for _ in range(40):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(len(data), size=4)] = random.integers(256, size=4)
        try:
            opened = open_video("video", changed.tobytes())
            opened.frames(2, 6, SIZE)
            read_soundtrack("video", changed.tobytes(), 8000, 1, opened.start)
        except InvalidRequest as error:
            refusals.append(str(error))
    assert {message.split()[0] for message in refusals} == {"video"}
    assert capfd.readouterr().err == ""


def test_pictures_in_mp4s_boxes_are_no_videos():
    avif = io.BytesIO()
    Image.new("RGB", SIZE).save(avif, "AVIF")
    assert avif.getvalue()[4:8] == b"ftyp"
    assert not is_video(avif.getvalue())
    assert is_video(SOURCE)


def heard(ffmpeg, name, mix="anull"):
    raw = ffmpeg(f"-i {name} -vn -af {mix} -rematrix_maxval 1 -ac 2 -ar 32000 -f f32le out.raw")
    return np.frombuffer(raw, np.float32).reshape(-1, 2).T


@pytest.mark.parametrize(
    ("arguments", "mix"),
    [
        ("-ar 11025 -c:a pcm_u8 a.wav", "pan=stereo|c0=c0|c1=c0"),
        ("-ar 96000 -af pan=5.1|FL=c0|FC=c0|BR=0.3*c0 a.flac", "anull"),
        ("-ar 44100 -af pan=stereo|c0=c0|c1=-0.5*c0 a.m4a", "anull"),
        ("-ac 2 a.opus", "anull"),
        ("-ac 2 a.aac", "anull"),
        ("-i cover.png -map 0 -map 1 -c:v copy -ac 2 a.mp3", "anull"),
    ],
)
def test_any_sample_rate_and_layout_becomes_stereo(ffmpeg, arguments, mix):
    samples = read_sound("audio", ffmpeg(f"{TONE} {arguments}"), 32000, 0.9)
    expected = heard(ffmpeg, arguments.split()[-1], mix)
    assert samples.shape == (2, 28800)
    assert np.abs(samples - expected[:, :28800]).max() < 0.01
    assert np.abs(samples - expected[:, 16:28816]).max() > 0.1


def test_cover_art_is_no_video_and_a_silent_video_is_no_sound(ffmpeg):
    song = ffmpeg(f"{TONE} -i cover.png -map 0 -map 1 -c:v copy -disposition:v attached_pic a.m4a")
    check_sound("audio", song)
    with pytest.raises(InvalidRequest, match=r"^video has no video stream"):
        open_video("video", song)
    with pytest.raises(InvalidRequest, match=r"^audio has no sound"):
        check_sound("audio", SOURCE)
    assert read_soundtrack("video", SOURCE, 32000, 1, 0) is None


def test_a_soundtrack_stays_in_step_with_its_frames(ffmpeg):
    ffmpeg(f"{TONE} -ac 2 -ar 32000 a.wav")
    tone = heard(ffmpeg, "a.wav")

    def soundtrack(inputs):
        data = ffmpeg(f"{inputs} -c:v png -vsync passthrough -c:a copy a.mkv")
        return read_soundtrack("video", data, 32000, 0.5, open_video("video", data).start)

    late = soundtrack("-i in.mov -itsoffset 0.2 -i a.wav")
    assert np.array_equal(late, np.pad(tone[:, :9600], ((0, 0), (6400, 0))))
    early = soundtrack("-itsoffset 0.2 -i in.mov -i a.wav")
    assert np.array_equal(early, tone[:, 6400:22400])


def test_a_gap_is_silence_and_is_filled_no_further_than_it_is_read():
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        for seconds in (0, 1, 500):
            frame = av.AudioFrame.from_ndarray(np.full((1, 800), 16384, np.int16), "s16", "mono")
            frame.sample_rate = 8000
            frame.time_base = Fraction(1, 8000)
            frame.pts = seconds * 8000
            container.mux(stream.encode(frame))
    tracemalloc.start()
    try:
        samples = read_sound("audio", file.getvalue(), 8000, 2)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    expected = np.zeros((2, 16_000), np.float32)
    expected[:, :800] = 0.5
    expected[:, 8000:8800] = 0.5
    assert np.array_equal(samples, expected)
    assert peak_bytes < 8 << 20  # the whole gap would take 32 MB


def test_sounds_beyond_the_limits_are_refused(ffmpeg):
    for data, message in (
        (sound(0, 6010, 10), "lasts 601 s; the limit is 600 s"),
        (sound(0, 100, 800_000), "has 800000 samples a second"),
        (sound(0, 0, 8000), "has no sound"),
        (ffmpeg(f"{TONE} -af volume=1000 -c:a pcm_f32le a.wav"), "is damaged"),
        (ffmpeg(f"{TONE} -c:a adpcm_ms a.wav"), "holds adpcm_ms audio, which is not read"),
        (b"", "is damaged"),
    ):
        with pytest.raises(InvalidRequest, match=f"^audio {message}"):
            check_sound("audio", data)
