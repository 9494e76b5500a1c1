"""`d3ds report`: one HTML file that shows what a run or a comparison did. Private."""
