"""Shells, cells, edits, checkpoints and changes, by the official client on a real stack."""

import asyncio
import base64
import re

import pytest

from sandmesh_checks.harness.waiting import wait_until


async def test_a_model_edits_in_a_shell_and_rolls_back_without_regaining_a_rule(
    serve, client, labels
):
    async with serve("--allow=revoked.test:22", "--max-checkpoints=1", "--ttl=1h") as model:
        box = {"sandbox_id": await model.create()}
        make = r"mkdir app; cd app; A=kept; printf '\351\r\none\r\ntwo\r\n' > f; chmod 751 f"
        await model("run_in_shell", command=make, **box)
        point = await model("create_checkpoint", description="before", **box)
        assert point["checkpoint_id"] in await model.refused("create_checkpoint", **box)
        (snapshot,) = client.snapshots.list(labels=labels)
        assert (snapshot.expire_time - snapshot.create_time).total_seconds() == pytest.approx(3600)

        edits = [("one\n", "1\n1.5\n"), ("two", "2")]
        await asyncio.gather(
            *(model("edit_file", path="app/f", old_text=a, new_text=b, **box) for a, b in edits)
        )
        ambiguous = await model.refused("edit_file", path="app/f", old_text="1", new_text="", **box)
        assert "lines 2 and 3" in ambiguous
        sandbox = client.get(box["sandbox_id"])
        assert sandbox.files.read("app/f") == b"\xe9\r\n1\r\n1.5\r\n2\r\n"
        assert sandbox.files.stat("app/f").mode == 0o751
        listed = await model("list_files", path="app", **box)
        assert listed == {"entries": [{"name": "f", "type": "file", "size": 14}]}

        sandbox.revoke("revoked.test:22")
        await model("run_in_shell", command="A=spoilt; rm f", **box)
        await model("rollback", **box, **point)
        after = await model(
            "run_in_shell", command="echo $A; tail -1 f; getent hosts revoked.test", **box
        )
        assert (after["output"], after["network_denied"]) == ("kept\ntwo\r\n", ["revoked.test"])

        foreign = sandbox.snapshot()
        for tool, more in (("rollback", box), ("show_changes", box), ("delete_checkpoint", {})):
            assert "no checkpoint" in await model.refused(tool, checkpoint_id=foreign.id, **more)
        assert (await model("list_sandboxes"))["checkpoints"] == [
            {**point, **box, "description": "before"}
        ]
        assert "--template interpreter" in str(
            (await model.session.call_tool("run_code", {"code": "1", **box})).content
        )
    wait_until(
        lambda: [each.id for each in client.snapshots.list(labels=labels)] == [foreign.id],
        "the server to delete its checkpoint, and no other snapshot",
    )


@pytest.mark.slow
async def test_changes_and_listings_are_bounded_and_say_how_to_see_the_rest(serve):
    async with serve("--max-output=1000", "--max-checkpoints=1") as model:
        box = {"sandbox_id": await model.create()}
        await model("run_command", command="echo old > a; touch gone", **box)
        await model("delete_checkpoint", **await model("create_checkpoint", **box))
        point = await model("create_checkpoint", **box)
        change = "echo new > a; rm gone; seq 9000 > long; mkdir many; cd many; touch $(seq 100 199)"
        await model("run_command", command=change, **box)

        shown = await model("show_changes", exclude=["many"], **box, **point)
        a, gone, long = shown["changes"]
        assert (a["path"], a["kind"], gone["kind"]) == ("/home/user/a", "modified", "deleted")
        assert a["diff"].endswith("-old\n+new\n")
        assert re.search(r"\+1\n.*bytes left out.*\+9000\n$", long["diff"], re.S)
        assert len(long["diff"]) < 1000
        everything = await model("show_changes", diff=False, paths=["/home/user"], **box)
        assert re.search(r"first \d+ of 10\d changes.*paths or exclude", everything["note"])

        names, page = [], {"next_offset": 0}
        while "next_offset" in page:
            page = await model("list_files", path="many", offset=page["next_offset"], **box)
            assert len(page["entries"]) < 30
            names += [entry["name"] for entry in page["entries"]]
        assert names == [str(number) for number in range(100, 200)]


@pytest.mark.slow
async def test_javascript_cells_keep_state_and_can_be_interrupted_and_restarted(serve, client):
    async with serve("--max-output=1000") as model:
        box = {"sandbox_id": await model.create()}

        async def cell(code):
            return await model("run_code", code=code, language="javascript", **box)

        assert (await cell("let x = 6; console.log('hi')"))["output"] == "hi\n"
        assert (await cell("x * 7"))["results"] == [{"text": "42"}]
        error = (await cell("null.y"))["error"]
        assert (error["name"], "TypeError" in error["traceback"]) == ("TypeError", True)

        spinning = asyncio.create_task(cell("require('fs').writeFileSync('begun', ''); for (;;);"))
        files = client.get(box["sandbox_id"]).files
        await asyncio.to_thread(wait_until, lambda: files.exists("begun"), "the cell to begin")
        await model("interrupt_context", context="javascript", **box)
        assert "error" in await spinning
        assert (await cell("x"))["results"] == [{"text": "6"}]
        await model("restart_context", context="javascript", **box)
        assert (await cell("x"))["error"]["name"] == "ReferenceError"


@pytest.mark.slow
async def test_python_cells_give_tables_as_text_and_only_real_images(serve):
    async with serve("--template=interpreter", "--max-output=2000") as model:
        box = {"sandbox_id": await model.create()}

        async def cell(code):
            return await model.settled("run_code", code=code, timeout_seconds=300, **box)

        table = await cell("import pandas as pd; t = pd.DataFrame({'a': [1, 2], 'b': [3, 4]}); t")
        assert table["results"] == [{"text": "   a  b\n0  1  3\n1  2  4"}]

        chart = await cell("t.plot();")
        (image,) = model.images
        assert (chart["results"][0]["image"], image.mime_type) == (1, "image/png")
        assert base64.b64decode(image.data).startswith(b"\x89PNG")

        shown = await cell(
            "import io, PIL.Image; from IPython.display import Image, display\n"
            "PIL.Image.new('RGB', (9, 9)).save(photo := io.BytesIO(), 'JPEG')\n"
            "display({'image/png': 'AAAA'}, raw=True)\n"
            "for n in range(5): print(str(n) * 900); display(Image(photo.getvalue()))"
        )
        assert [each.mime_type for each in model.images] == ["image/jpeg"] * 4
        assert "not a valid image/png" in shown["results"][0]["note"]
        assert "at most 4" in shown["results"][5]["note"]
        pages = await model.pages("read_output", process_id=shown["process_id"], **box)
        assert "".join(pages) == "".join(f"{str(n) * 900}\n" for n in range(5))

        error = (await cell("def f(): return t.c\nf()"))["error"]
        assert (error["name"], "return t.c" in error["traceback"]) == ("AttributeError", True)
        assert "variables are gone" in (await cell("import os; os._exit(1)"))["note"]
