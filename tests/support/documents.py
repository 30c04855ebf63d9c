"""Small PDFs, written by hand, and content parts that carry files."""

import base64


def pdf(*pages, size=(200, 100), objects=(), catalog="", page="", resources="", trailer=""):
    """Each page is a text, or a content stream in bytes. `objects` are numbered from 100."""
    bodies = {
        1: f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        3: "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
        **dict(enumerate(objects, 100)),
    }
    numbers = range(1000, 1000 + 2 * len(pages), 2)
    bodies[2] = f"<< /Type /Pages /Count {len(pages)} /Kids [{' '.join(f'{each} 0 R' for each in numbers)}] >>"
    for number, content in zip(numbers, pages):
        if isinstance(content, str):
            lines = " ".join(f"({line}) '" for line in content.splitlines())
            content = f"BT /F 12 Tf 14 TL 10 {size[1] - 10} Td {lines} ET".encode("cp1252")
        bodies[number] = (
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] /Contents {number + 1} 0 R "
            f"/Resources << /Font << /F 3 0 R >> {resources} >> {page} >>"
        )
        bodies[number + 1] = stream(content.decode("latin-1"))
    text, table = "%PDF-1.7\n", "xref\n0 1\n0000000000 65535 f \n"
    for number, body in sorted(bodies.items()):
        table += f"{number} 1\n{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Size {max(bodies) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + end).encode("latin-1")


def stream(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"


def locked_pdf():
    encryption = f"<< /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >>"
    return pdf("Secret", objects=[encryption], trailer="/Encrypt 100 0 R /ID [<00> <00>]")


def slow_pdf():
    """Its text is read at once, but rendering it paints a shading over the whole page 200,000 times."""
    function = "<< /FunctionType 2 /Domain [0 1] /C0 [0] /C1 [1] /N 1 >>"
    shading = f"<< /ShadingType 3 /ColorSpace /DeviceGray /Coords [300 300 0 300 300 900] /Function {function} >>"
    return pdf(b"/S sh " * 200_000, size=(600, 600), resources=f"/Shading << /S {shading} >>")


def url_of(content):
    return "data:application/octet-stream;base64," + base64.b64encode(content).decode()


def file_part(content, name="a"):
    return {"type": "file", "file": {"filename": name, "file_data": url_of(content)}}
