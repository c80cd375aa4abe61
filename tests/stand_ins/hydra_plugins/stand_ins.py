from pathlib import Path

from hydra.plugins.search_path_plugin import SearchPathPlugin


class StandIns(SearchPathPlugin):
    def manipulate_search_path(self, search_path):
        search_path.append("stand-ins", f"file://{Path(__file__).parents[1] / 'conf'}")
