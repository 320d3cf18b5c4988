"""Reads a request's image file within the limits on size, time and total memory."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from oodlab.cli.server.limits import ServerLimits
from oodlab.data.io.python_inputs import EncodedImage

MAX_FORM_FIELD_COUNT = 32


def create_overload_error(cause: str) -> HTTPException:
    return HTTPException(503, f"The server is overloaded: {cause}. Retry later.", {"Retry-After": "1"})


class UploadReader:
    def __init__(self, limits: ServerLimits) -> None:
        self.limits, self.buffered_bytes = limits, 0

    @asynccontextmanager
    async def read_file(self, request: Request) -> AsyncIterator[EncodedImage]:
        """Read a raw body, or a multipart form's one file. It counts as `buffered_bytes` until the context exits."""
        self._check_body_size(int(request.headers.get("content-length", 0)))
        body_bytes = 0

        async def stream_body() -> AsyncGenerator[bytes]:
            nonlocal body_bytes
            async for chunk in request.stream():
                body_bytes += len(chunk)
                self.buffered_bytes += len(chunk)
                self._check_body_size(body_bytes)
                if self.buffered_bytes > self.limits.compute_buffer_capacity(body_bytes):
                    raise create_overload_error("its upload buffer is full")
                yield chunk

        try:
            yield await self._parse_body(request, stream_body())
        finally:
            self.buffered_bytes -= body_bytes

    def _check_body_size(self, body_bytes: int) -> None:
        if body_bytes > self.limits.max_body_bytes:
            raise HTTPException(413, f"The body is over the limit of {self.limits.max_body_mb:g} MB (--max-body-mb).")

    async def _parse_body(self, request: Request, chunks: AsyncGenerator[bytes]) -> EncodedImage:
        try:
            async with asyncio.timeout(self.limits.upload_timeout), aclosing(chunks):
                if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                    return await _parse_form(request, chunks)
                content = bytearray()
                async for chunk in chunks:
                    content += chunk
                return EncodedImage(None, bytes(content))
        except TimeoutError:
            message = f"The body did not arrive within {self.limits.upload_timeout:g} seconds (--upload-timeout)."
            raise HTTPException(408, message, {"Connection": "close"}) from None


async def _parse_form(request: Request, chunks: AsyncGenerator[bytes]) -> EncodedImage:
    """The file's name only supplies the suffix by which camera RAW files are recognized."""
    try:
        form = await MultiPartParser(request.headers, chunks, max_files=1, max_fields=MAX_FORM_FIELD_COUNT).parse()
    except MultiPartException as error:
        raise HTTPException(400, f"Cannot read the form: {error.message}") from None
    try:
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                return EncodedImage(Path(value.filename or ""), await value.read())
        raise HTTPException(400, "The form has no file. Send one, as in `curl -F file=@image.jpg`.")
    finally:
        await form.close()
