"""Attaching, pasting and showing images."""

from PIL import Image
from playwright.async_api import expect

from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.images import processor
from tests.runtime.api.images.pictures import base64_of, file_of, noise, serve
from tests.runtime.api.page.chat import box, button, converse, wait_for_end
from tests.runtime.tiny_vision import save_vision_model

PASTE = """(box, base64) => {
  const clipboardData = new DataTransfer();
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  clipboardData.items.add(new File([bytes], "pasted.png", { type: "image/png" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


async def choose(page, **files):
    async with page.expect_file_chooser() as chooser:
        await button(page, "Attach image").click()
    chosen = [{"name": n, "mimeType": "image/jpeg", "buffer": data} for n, data in files.items()]
    await (await chooser.value).set_files(chosen)


async def test_images_are_attached_pasted_removed_kept_and_sent(rig, page, tmp_path, monkeypatch):
    seen, decode = [], processor.decode
    monkeypatch.setattr(processor, "decode", lambda data: seen.append(decode(data)) or seen[-1])
    save_vision_model("qwen3_vl", tmp_path / "model")
    await serve(rig, tmp_path / "model", defaults=RequestDefaults(sample_len=4))
    await page.goto(rig.url)
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = file_of(Image.new("RGB", (4000, 3000), "red"), "JPEG", exif=exif)
    await choose(page, photo=photo, notes=b"text", unwanted=file_of(noise(9, 9)))
    await expect(page.get_by_role("alert")).to_contain_text("cannot read notes as an image")
    await button(page, "Remove image 2").click()
    await box(page).evaluate(PASTE, base64_of(Image.new("RGBA", (40, 20))))
    attached = page.get_by_role("list", name="Attached images").get_by_role("img")
    await expect(attached).to_have_count(2)
    await page.reload()
    await expect(attached).to_have_count(2)

    await button(page, "Send").click()
    await wait_for_end(page.locator(".reply"))
    await expect(attached).to_have_count(0)
    assert [image.size for image in seen] == [(1152, 1536), (40, 20)]
    assert seen[1].getpixel((5, 5)) == (255, 255, 255)

    await page.reload()
    shown = page.get_by_role("list", name="Your images").get_by_role("img")
    await expect(shown.last).to_have_js_property("naturalWidth", 40)
    requests, add = [], rig.engine.scheduler.add
    rig.engine.scheduler.add = lambda request: requests.append(request) or add(request)
    await converse(page, "And?")
    assert [len(request.images) for request in requests] == [2]

    await choose(page, thin=file_of(noise(600, 1)))
    await button(page, "Send").click()
    await expect(page.get_by_role("alert")).to_contain_text("Image 3 has 600 x 1 pixels")
    await expect(attached).to_have_count(1)


async def test_a_model_without_images_offers_none(rig, page):
    await rig.serve({"a": "0-11"})
    await page.goto(rig.url)
    await expect(page.locator("#state")).to_have_text("ready")
    await expect(button(page, "Attach image")).to_be_hidden()


async def test_a_model_that_writes_no_text_says_what_it_does(rig, page):
    await rig.serve({"a": "0-11"})
    status = await (await rig.http.get("/status")).json()
    await page.route("**/status", lambda route: route.fulfill(json=status | {"task": "embed"}))
    await page.goto(rig.url)
    await expect(page.locator("#task")).to_contain_text("tested makes embeddings")
    await expect(box(page)).to_be_hidden()
