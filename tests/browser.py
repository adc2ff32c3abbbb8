"""A real headless browser."""

from contextlib import contextmanager

from tests.support import require_program


@contextmanager
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    # It resolves no name, so neither a page nor the browser itself can reach beyond loopback.
    nowhere = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", nowhere):
        options.add_argument(flag)
    with webdriver.Chrome(
        options, webdriver.ChromeService(require_program("chromedriver"))
    ) as driver:
        yield driver


def text_of(driver, element):
    return driver.find_element("id", element).get_property("textContent")


def loaded(driver):
    """Every address that the page has fetched."""
    return driver.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
