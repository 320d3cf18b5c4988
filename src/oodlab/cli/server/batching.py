"""Scores concurrent requests together, off the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import numpy as np

from oodlab.data.io.file_sets import create_decoding_pool
from oodlab.data.io.python_inputs import EncodedImage, ImageLoader, LoadedImage
from oodlab.scoring.guard import Guard, Verdict

MAX_WAIT_SECONDS, MAX_WAIT_FRACTION = 0.05, 0.1  # the fraction is of the previous batch's duration


class BatchScorer:
    """Decodes each file on a thread pool, and passes the decoded images to `Guard.predict` on one more thread."""

    def __init__(self, guard: Guard, max_pixels: int, record_batch_size: Callable[[int], None]) -> None:
        self._guard, self._max_pixels, self._record_batch_size = guard, max_pixels, record_batch_size
        self._loader = ImageLoader(guard.classifier.preprocessing)
        self._decoding_pool, self._scoring_thread = create_decoding_pool(), ThreadPoolExecutor(1)
        self._queue: deque[tuple[LoadedImage, asyncio.Future[Verdict]]] = deque()
        self._queue_changed = asyncio.Event()

    def warm_up(self) -> None:
        """The first pass optimizes the network, which would delay the first request by seconds."""
        preprocessing = self._guard.classifier.preprocessing
        image = LoadedImage(np.full((*preprocessing.size, preprocessing.channels), 128, np.uint8))
        self._scoring_thread.submit(self._guard.predict, image).result()

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        with self._decoding_pool, self._scoring_thread:
            task = asyncio.create_task(self._score_queued_images())
            try:
                yield
            finally:
                task.cancel()

    async def score_file(self, file: EncodedImage) -> Verdict:
        """Cancelling this call removes the file from the queue."""
        loop = asyncio.get_running_loop()
        image = await loop.run_in_executor(self._decoding_pool, self._loader.load_file, file, self._max_pixels)
        image = image._replace(path=None)
        if image.pixels is None:
            return self._guard.predict(image)[0]  # it runs no network
        future: asyncio.Future[Verdict] = loop.create_future()
        self._queue.append((image, future))
        self._queue_changed.set()
        try:
            return await future
        except asyncio.CancelledError:
            self._queue = deque(item for item in self._queue if item[1] is not future)
            raise

    async def _score_queued_images(self) -> None:
        max_batch_size = self._guard.scorer.chunk_size
        while True:
            await self._wait_for_queue_length(1)
            batch = [self._queue.popleft() for _ in range(min(len(self._queue), max_batch_size))]
            self._record_batch_size(len(batch))
            start = time.monotonic()
            await self._score_batch(batch)
            # Without this wait, clients that each send one request at a time stay split over two smaller batches.
            with suppress(TimeoutError):
                async with asyncio.timeout(min(MAX_WAIT_SECONDS, MAX_WAIT_FRACTION * (time.monotonic() - start))):
                    await self._wait_for_queue_length(min(len(batch) + len(self._queue), max_batch_size))

    async def _wait_for_queue_length(self, length: int) -> None:
        while len(self._queue) < length:
            self._queue_changed.clear()
            await self._queue_changed.wait()

    async def _score_batch(self, batch: list[tuple[LoadedImage, asyncio.Future[Verdict]]]) -> None:
        """A batch that fails is halved until the error reaches only the requests that cause it."""
        images, loop = [image for image, _ in batch], asyncio.get_running_loop()
        try:
            verdicts = await loop.run_in_executor(self._scoring_thread, self._guard.predict, images)
        except Exception as error:
            if len(batch) == 1:
                if not batch[0][1].cancelled():
                    batch[0][1].set_exception(error)
                return
        else:
            for (_, future), verdict in zip(batch, verdicts, strict=True):
                if not future.cancelled():
                    future.set_result(verdict)
            return
        # This is outside the `except` block, whose traceback holds the failed pass's tensors.
        await self._score_batch(batch[: len(batch) // 2])
        await self._score_batch(batch[len(batch) // 2 :])
