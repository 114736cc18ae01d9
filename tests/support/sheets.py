from typing import NamedTuple

import xlsxwriter


class Shown(NamedTuple):
    number: float
    code: str | int


class Formula(NamedTuple):
    text: str
    result: object


def write_sheet(path, rows, merged=()):
    """`merged` has ranges such as "A2:A3", whose value is in `rows`."""
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for cells in merged:
            sheet.merge_range(cells, "")
        for number, row in enumerate(rows):
            for column, cell in enumerate(row):
                if isinstance(cell, Shown):
                    style = book.add_format({"num_format": cell.code})
                    sheet.write_number(number, column, cell.number, style)
                elif isinstance(cell, Formula):
                    sheet.write_formula(number, column, cell.text, None, cell.result)
                else:
                    sheet.write(number, column, cell)
    return path
