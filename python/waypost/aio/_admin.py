"""The client's methods that follow a message or administer the site. Most are named after a command."""

import json
import os
from collections.abc import Iterable
from typing import Any, Literal, cast

from .. import _native
from .._waiting import complete
from ..types import AckLevel, Duration, Path, Report
from ._message import Message


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class Administration:
    _connection: _native.Connection

    async def _ask(self, method: str, timeout: Duration | None, **arguments: object) -> Any:
        request = json.dumps({"method": method, **arguments})
        return json.loads(await complete(self._connection.administer(request, timeout)))

    async def confirm(self, id: str, ack: AckLevel, *, timeout: Duration | None = None) -> None:
        """Waits until a message from this site has reached the level `ack`."""
        await self._ask("confirm", timeout, id=id, ack=ack)

    async def trace(self, id: str, *, timeout: Duration | None = None) -> Report:
        """Finds where a message from this site is, and why it waits there."""
        return cast(Report, await self._ask("trace", timeout, id=id))

    async def cancel(
        self, id: str, *, timeout: Duration | None = None
    ) -> Literal["yes", "too-late", "outcome-unknown"]:
        """Tries to cancel a message from this site, and says whether that was in time."""
        return cast(Literal["yes", "too-late", "outcome-unknown"], await self._ask("cancel", timeout, id=id))

    async def status(self, *, timeout: Duration | None = None) -> Report:
        """The site's neighbours, queues, backlog and use of space."""
        return cast(Report, await self._ask("status", timeout))

    async def routes(self, *, timeout: Duration | None = None) -> list[Report]:
        """The current route to each site."""
        return list(await self._ask("routes", timeout))

    async def sites(self, *, timeout: Duration | None = None) -> list[Report]:
        """Every known site, with its services and subscriptions."""
        return list(await self._ask("sites", timeout))

    async def ping(self, site: str, *, timeout: Duration | None = None) -> Report:
        """Asks each site on the path to `site` to answer."""
        return cast(Report, await self._ask("ping", timeout, site=site))

    async def links(self, *, timeout: Duration | None = None) -> list[Report]:
        """Every link that the site has had or is configured to dial."""
        return list(await self._ask("links", timeout))

    async def pause_link(self, name: str, *, timeout: Duration | None = None) -> int:
        """Closes the links with this name or to this site until they are resumed, and counts them."""
        return int(await self._ask("pause_link", timeout, name=name))

    async def resume_link(self, name: str, *, timeout: Duration | None = None) -> int:
        """Ends a pause, and counts the links."""
        return int(await self._ask("resume_link", timeout, name=name))

    async def add_subscription(
        self, pattern: str, queue: str, *, filter: str | None = None, timeout: Duration | None = None
    ) -> bool:
        """Subscribes a queue to topics, even while no program runs. Returns whether that is new."""
        return bool(await self._ask("add_subscription", timeout, pattern=pattern, queue=queue, filter=filter))

    async def remove_subscription(
        self, pattern: str, queue: str, *, filter: str | None = None, timeout: Duration | None = None
    ) -> int:
        """Removes a queue's subscriptions to a pattern, or the one with this filter, and counts them."""
        return int(
            await self._ask("remove_subscription", timeout, pattern=pattern, queue=queue, filter=filter)
        )

    async def lists(self, *, timeout: Duration | None = None) -> dict[str, list[str]]:
        """The lists of sites that are defined here."""
        return dict(await self._ask("lists", timeout))

    async def set_list(
        self, name: str, sites: str | Iterable[str], *, timeout: Duration | None = None
    ) -> bool:
        """Sets the sites that `QUEUE@list:NAME` means. Returns whether this replaced a list."""
        return bool(await self._ask("set_list", timeout, name=name, sites=_listed(sites)))

    async def delete_list(self, name: str, *, timeout: Duration | None = None) -> bool:
        """Deletes a list of sites, and returns whether it existed."""
        return bool(await self._ask("delete_list", timeout, name=name))

    async def dead_letters(
        self, queue: str | None = None, *, timeout: Duration | None = None
    ) -> list[Report]:
        """Lists all dead letters, or those that were sent to a queue of this name."""
        return list(await self._ask("dead_letters", timeout, queue=queue))

    async def dead_letter(
        self, id: str, to: str | None = None, *, timeout: Duration | None = None
    ) -> Message:
        """Reads a dead letter. `to` chooses one copy of a message that failed at several addresses."""
        return Message(await complete(self._connection.dead_letter(id, to, timeout)))

    async def retry_dead(self, letters: Iterable[Report], *, timeout: Duration | None = None) -> int:
        """Sends again these of the letters that `dead_letters` listed, and counts them."""
        return int(await self._ask("retry_dead", timeout, letters=list(letters)))

    async def purge_dead(self, letters: Iterable[Report], *, timeout: Duration | None = None) -> int:
        """Deletes these of the letters that `dead_letters` listed, and counts them."""
        return int(await self._ask("purge_dead", timeout, letters=list(letters)))

    async def replies(self, *, timeout: Duration | None = None) -> list[Report]:
        """Lists the requests whose outcome this site stores or waits for."""
        return list(await self._ask("replies", timeout))

    async def forget_replies(self, ids: str | Iterable[str], *, timeout: Duration | None = None) -> int:
        """Deletes the record of these requests, which does not cancel them, and counts them."""
        return int(await self._ask("forget_replies", timeout, ids=_listed(ids)))

    async def forget_losses(self, *, timeout: Duration | None = None) -> int:
        """Clears the losses that `status` reports, and counts them."""
        return int(await self._ask("forget_losses", timeout))

    async def purge_queue(self, queue: str, *, timeout: Duration | None = None) -> int:
        """Deletes every message in a queue, and counts them."""
        return int(await self._ask("purge_queue", timeout, queue=queue))

    async def delete_queue(self, queue: str, *, timeout: Duration | None = None) -> int:
        """As `purge_queue`, and then deletes the queue itself."""
        return int(await self._ask("delete_queue", timeout, queue=queue))

    async def redirect(self, old: str, new: str, *, timeout: Duration | None = None) -> int:
        """Sends the unconfirmed messages for the site `old` to the site `new`, and counts them."""
        return int(await self._ask("redirect", timeout, old=old, new=new))

    async def export_file(self, site: str, path: Path, *, timeout: Duration | None = None) -> Report:
        """Writes what waits here for `site` to a new file, which can be carried there by hand."""
        return cast(Report, await self._ask("export_file", timeout, site=site, path=os.fspath(path)))

    async def import_file(self, path: Path, *, timeout: Duration | None = None) -> Report:
        """Reads a file that another site exported for this one."""
        return cast(Report, await self._ask("import_file", timeout, path=os.fspath(path)))
