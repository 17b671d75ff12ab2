"""From the file of a document to its pages: text files, PDF and .docx, and the text files of a folder."""
