// Package manual checks the README and the pages in docs. It needs no privilege.
package manual

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

var (
	codeBlock = regexp.MustCompile("(?s)```.*?```")
	codeSpan  = regexp.MustCompile("`[^`\n]*`")
	heading   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	link      = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	// mention is how messages and comments name a page.
	mention = regexp.MustCompile(`\bdocs/[\w-]+\.md(#[\w-]+)?`)
	// punctuation is what GitHub leaves out of a heading's anchor.
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

var repository = os.DirFS("../..")

func read(t *testing.T, files fs.FS, name string) string {
	t.Helper()
	text, err := fs.ReadFile(files, name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func pages(t *testing.T, files fs.FS) []string {
	t.Helper()
	names, err := fs.Glob(files, "docs/*.md")
	if err != nil || len(names) == 0 {
		t.Fatalf("found no page in docs: %v", err)
	}
	return names
}

// linksOf returns a page's relative links, as paths from the repository's root.
func linksOf(t *testing.T, files fs.FS, page string) (targets []string) {
	t.Helper()
	prose := codeSpan.ReplaceAllString(codeBlock.ReplaceAllString(read(t, files, page), ""), "")
	for _, match := range link.FindAllStringSubmatch(prose, -1) {
		switch target := match[1]; {
		case strings.Contains(target, "://"):
		case strings.HasPrefix(target, "#"):
			targets = append(targets, page+target)
		default:
			targets = append(targets, path.Join(path.Dir(page), target))
		}
	}
	return targets
}

// exists reports whether target is a file, or a heading in one.
func exists(t *testing.T, files fs.FS, target string) bool {
	t.Helper()
	name, anchor, hasAnchor := strings.Cut(target, "#")
	if _, err := fs.Stat(files, name); err != nil || !hasAnchor {
		return err == nil
	}
	headings := heading.FindAllStringSubmatch(codeBlock.ReplaceAllString(read(t, files, name), ""), -1)
	return slices.ContainsFunc(headings, func(match []string) bool {
		return strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-") == anchor
	})
}

func brokenLinks(t *testing.T, files fs.FS) (broken []string) {
	t.Helper()
	for _, page := range append(pages(t, files), "README.md") {
		for _, target := range linksOf(t, files, page) {
			if !exists(t, files, target) {
				broken = append(broken, fmt.Sprintf("%s links to %s", page, target))
			}
		}
	}
	return broken
}

func TestEveryLinkResolves(t *testing.T) {
	for _, broken := range brokenLinks(t, repository) {
		t.Errorf("%s, which does not exist", broken)
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	got := brokenLinks(t, fstest.MapFS{
		"README.md": {Data: []byte("[a](docs/a.md#--drop-in) [b](docs/b.md) [c](https://example.com/c) `[d](d.md)`")},
		"docs/a.md": {Data: []byte("## `--drop-in`\n```sh\n# comment\n```\n[e](#comment) [f](../README.md)")},
	})
	if want := []string{"docs/a.md links to docs/a.md#comment", "README.md links to docs/b.md"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestTheReadmeLinksEveryPage(t *testing.T) {
	linked := linksOf(t, repository, "README.md")
	for _, page := range pages(t, repository) {
		if !slices.Contains(linked, page) {
			t.Errorf("README.md has no link to %s", page)
		}
	}
}

func TestPagesThatTheCodeNamesExist(t *testing.T) {
	for _, dir := range []string{"conflist-examples", "pkg", "plugins", "scripts"} {
		err := fs.WalkDir(repository, dir, func(name string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			for _, target := range mention.FindAllString(read(t, repository, name), -1) {
				if !exists(t, repository, target) {
					t.Errorf("%s names %s, which does not exist", name, target)
				}
			}
			return nil
		})
		if err != nil {
			t.Error(err)
		}
	}
}
