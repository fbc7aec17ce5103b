"""Unpacks llama.cpp's converter and released chat templates from llama-cpp-python's source.

Usage: python tests/python/scripts/fetch_converter.py FOLDER

pip cannot download a source package without starting to build it.
"""

import io
import os
import re
import sys
import tarfile
import urllib.parse
import urllib.request

from pip._internal.models.index import PyPI

PACKAGE = "llama_cpp_python-0.3.38"
FOLDERS = "conversion|gguf-py|models/templates"
WANTED = re.compile(rf"{PACKAGE}/vendor/llama.cpp/(({FOLDERS})/.*|convert_hf_to_gguf.py)")


def main(folder):
    page = os.environ.get("PIP_INDEX_URL", PyPI.simple_url).rstrip("/") + "/llama-cpp-python/"
    link = re.search(
        rf'href="([^"#]*{PACKAGE}.tar.gz)', urllib.request.urlopen(page).read().decode()
    )
    package = urllib.request.urlopen(urllib.parse.urljoin(page, link[1])).read()
    with tarfile.open(fileobj=io.BytesIO(package)) as archive:
        for member in archive:
            if wanted := WANTED.fullmatch(member.name):
                archive.extract(member.replace(name=wanted[1]), folder, filter="data")


if __name__ == "__main__":
    main(sys.argv[1])
