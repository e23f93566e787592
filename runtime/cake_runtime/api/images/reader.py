"""Fetches and processes requests' images off the event loop, within budgets that all share."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cached_property
from operator import attrgetter

from cachetools import LRUCache

from cake_planner.errors import CakeError
from cake_runtime.api.errors import ApiError, ContextOverflow
from cake_runtime.api.images import fetch
from cake_runtime.api.images.chat_images import ChatImages
from cake_runtime.api.images.decode import BadImage, check_data_url, data_of, is_data_url
from cake_runtime.api.images.processor import ImageProcessor, ProcessedImage
from cake_runtime.api.text.tokenizer import Tokenizer

MAX_IMAGES = 100
MAX_CACHED_BYTES = 256 << 20
"""An agent sends the same images with every turn, so the latest are kept as they were processed."""
MAX_HELD_BYTES = 1 << 30
"""What open requests hold of their images, which a replay needs."""
_FETCHES = 8
"""How many fetched files may be in memory."""


class ImageReader:
    def __init__(self, tokenizer: Tokenizer, hosts: Sequence[str] = ()) -> None:
        self._tokenizer, self._fetcher = tokenizer, fetch.ImageFetcher(hosts)
        self._fetches = asyncio.Semaphore(_FETCHES)
        # One image is decoded at a time, since that may take 600 MB.
        self._thread = ThreadPoolExecutor(1, "images")
        self._cache = LRUCache[bytes, ProcessedImage](MAX_CACHED_BYTES, attrgetter("size"))
        self._holders = Counter[ProcessedImage]()
        self._held_bytes = 0

    @asynccontextmanager
    async def read(
        self, sources: Sequence[tuple[str, str]], context: int
    ) -> AsyncIterator[ChatImages]:
        """Takes each image's URL, with the parameter that holds it."""
        if len(sources) > MAX_IMAGES:
            message = f"the request has over {MAX_IMAGES} images; leave out the oldest"
            raise ApiError(message, sources[0][1], "invalid_image")
        for number, (url, param) in enumerate(sources, 1):
            with _blamed(number, param):
                (check_data_url if is_data_url(url) else self._fetcher.checked)(url)
        images: list[ProcessedImage] = []
        seconds = fetch.FETCH_SECONDS
        with ExitStack() as held:
            url_bytes = sum(len(url) for url, _ in sources)
            self._charge(url_bytes)
            held.callback(self._charge, -url_bytes)
            for number, (url, param) in enumerate(sources, 1):
                with _blamed(number, param):
                    if is_data_url(url):
                        image = await self._processed(url)
                    else:
                        image, seconds = await self._fetched(url, seconds)
                images.append(image)
                _check_total(images, context, param)
                held.enter_context(self._holding(image))
            yield ChatImages(self._processor, images)

    @cached_property
    def _processor(self) -> ImageProcessor:
        return ImageProcessor(self._tokenizer)

    async def _fetched(self, url: str, seconds: float) -> tuple[ProcessedImage, float]:
        """Also returns what is left of `seconds`. The wait behind other fetches counts."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        try:
            async with asyncio.timeout_at(deadline):
                await self._fetches.acquire()
        except TimeoutError:
            raise _too_many() from None
        try:
            data = await self._fetcher.fetch(url, deadline)
            left = deadline - loop.time()
            return await self._processed(data), left
        finally:
            self._fetches.release()

    async def _processed(self, source: str | bytes) -> ProcessedImage:
        """Takes a data URL or a file's bytes."""

        def process() -> ProcessedImage:
            return self._processor.process(data_of(source) if isinstance(source, str) else source)

        key = await asyncio.to_thread(_digest, source)
        if not (image := self._cache.get(key)):
            image = await asyncio.get_running_loop().run_in_executor(self._thread, process)
        return self._cache.setdefault(key, image) if image.size <= self._cache.maxsize else image

    @contextmanager
    def _holding(self, image: ProcessedImage) -> Iterator[None]:
        """An image that requests share counts once."""
        self._charge(0 if self._holders[image] else image.size)
        self._holders[image] += 1
        try:
            yield
        finally:
            self._holders[image] -= 1
            if not self._holders[image]:
                del self._holders[image]
                self._charge(-image.size)

    def _charge(self, size: int) -> None:
        if size > 0 and self._held_bytes + size > MAX_HELD_BYTES:
            raise _too_many()
        self._held_bytes += size


def _too_many() -> CakeError:
    return CakeError("too many images are being served; try again soon", "QueueFull")


def _digest(source: str | bytes) -> bytes:
    data = source.encode() if isinstance(source, str) else source
    return hashlib.sha256(data).digest() + type(source).__name__.encode()


def _check_total(images: Sequence[ProcessedImage], context: int, param: str) -> None:
    if (tokens := sum(image.spans[-1].end for image in images)) >= context:
        raise ContextOverflow(tokens, context, param, exact=False)
    if sum(image.size for image in set(images)) > MAX_HELD_BYTES // 2:
        message = f"the images take over {MAX_HELD_BYTES >> 21} MiB once resized; send fewer"
        raise ApiError(message, param, "invalid_image", 413)


@contextmanager
def _blamed(number: int, param: str) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise ApiError(f"image {number} {error}", param, error.code, error.status) from None
