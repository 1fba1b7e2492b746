"""Archives, shards and Parquet files for tests and benchmarks, written by the usual libraries."""

import io
import tarfile
import zipfile
from pathlib import Path


def write_zip(path, files, compression=zipfile.ZIP_STORED):
    """Writes {name: bytes or text}, or such pairs, and returns the path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in _pairs(files):
            archive.writestr(name, content)
    return Path(path)


def write_tar(path, files, format=tarfile.PAX_FORMAT):
    """Writes as `write_zip` does. It uses gzip unless the path ends in .tar. A name may be a TarInfo."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if str(path).endswith(".tar") else "w:gz", format=format) as archive:
        for name, content in _pairs(files):
            header = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return Path(path)


def _pairs(files):
    for name, content in files.items() if isinstance(files, dict) else files:
        yield name, content.encode() if isinstance(content, str) else content


def labelled_files(folder):
    """Returns the class names of a folder, and each image's path and class index, as ImageFolder has them."""
    classes = sorted(path.name for path in Path(folder).iterdir() if path.is_dir())
    return classes, [(path, classes.index(path.parent.name)) for path in sorted(Path(folder).glob("*/*.jpg"))]


def write_shards(pattern, samples, count):
    """Writes dicts with the webdataset library, `count` to a shard, and returns their folder."""
    import webdataset

    Path(pattern).parent.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(str(pattern), maxcount=count, verbose=0) as writer:
        for sample in samples:
            writer.write(sample)
    return Path(pattern).parent


def folder_as_shards(folder, pattern, count):
    samples = (
        {"__key__": f"{number:06}", "jpg": path.read_bytes(), "cls": label}
        for number, (path, label) in enumerate(labelled_files(folder)[1])
    )
    return write_shards(pattern, samples, count)


def write_parquet(path, columns, features=None, rows_a_group=100):
    """Writes {name: values} with the datasets library. An image is given as its bytes."""
    import datasets

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table = datasets.Dataset.from_dict(columns)
    for name, feature in (features or {}).items():
        table = table.cast_column(name, feature)
    table.to_parquet(str(path), batch_size=rows_a_group)
    return Path(path)


def folder_as_parquet(folder, dest, count):
    import datasets

    classes, files = labelled_files(folder)
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=classes)}
    parts = [files[first : first + count] for first in range(0, len(files), count)]
    for number, part in enumerate(parts):
        columns = {"image": [path.read_bytes() for path, _ in part], "label": [label for _, label in part]}
        write_parquet(Path(dest, "data", f"train-{number:05}-of-{len(parts):05}.parquet"), columns, features)
    return Path(dest)
